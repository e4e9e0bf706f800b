"""Finding the DDP wrapper that holds a model's parameters."""

from unittest import mock

import torch

from mc2.lora import copies


def test_the_newest_wrapper_gathers_so_that_all_ranks_choose_the_same():
    model, wrappers = torch.nn.Linear(1, 1), []
    for _ in range(30):
        wrappers.append(wrapper := torch.nn.Sequential(model))
        wrapper.ddp_config, wrapper.start_param_sync = mock.Mock(), mock.Mock()
        copies._note(lambda made: None, wrapper)
        copies.finish_parameter_gather(model)
    assert [wrapper.start_param_sync.call_count for wrapper in wrappers] == [1] * 30
