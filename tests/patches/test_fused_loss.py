import contextlib
import copy
import inspect
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.layers import logits as left_out
from tests.support import fake_mindspeed, models
from tests.support.pool import device, on_ranks

pytestmark = pytest.mark.megatron


def verdicts():
    """What the report says of the loss since the last call."""
    entries = [entry for entry in mc2.report(reset=True) if entry.layer == "loss"]
    return {
        entry.reason.removeprefix("no fused loss: ") if entry.backend == "megatron" else "fused" for entry in entries
    }


@on_ranks(2)
@pytest.mark.parametrize(
    ("family", "tp", "options"),
    [
        ("gpt", 2, {}),
        ("llama", 2, {"sequence_parallel": False}),
        ("llama", 2, {"cross_entropy_loss_fusion": True}),
        ("prompt", 2, {}),
        ("gpt", 1, {}),
    ],
)
def test_the_loss_and_gradients_are_megatrons(family, tp, options):
    models.start(tp)
    model, batch = models.build(family, **options), models.tokens()
    batch[0, -1] = -100  # only ever a label
    stock = models.gradients(model, batch)
    mc2.enable(fused_loss=True, check=1)
    # Megatron's fused cross entropy rounds its gradient to bf16.
    models.assert_agree(models.gradients(model, batch), stock, 1e-2 if "cross_entropy_loss_fusion" in options else 1e-5)
    assert verdicts() == {"fused"}
    assert "forward" not in vars(model.output_layer)

    for switch_off in (lambda: mc2.enable(fused_loss=False), mc2.disable):
        mc2.turbo_config.fused_loss = True
        switch_off()
        models.token_losses(model, batch)
        assert not verdicts()


@on_ranks(4)
@pytest.mark.parametrize(("pp", "tied"), [(1, True), (1, False), (2, True)])
def test_it_trains_as_stock_under_megatrons_ddp(pp, tied):
    models.start(2, pp)

    def train(**options):
        model = models.build("llama", tied=tied, **options)
        return models.Trainer(model, overlap=True, distributed_optimizer=True, late_gather=pp == 1).run(range(2))

    stock = train()
    mc2.enable(fused_loss=True)
    models.assert_agree(train(gradient_accumulation_fusion=True), stock, 1e-4)
    assert verdicts() == ({"fused"} if pp == 1 or dist.get_rank() >= 2 else set())


def mtp_metrics():
    """What Megatron would log of the heads since the last call."""
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    tracker = dict(MTPLossLoggingHelper.tracker)
    MTPLossLoggingHelper.tracker.clear()
    return {name: value for name, value in tracker.items() if torch.is_tensor(value)}


def has_option(name):
    from megatron.core.transformer import TransformerConfig

    return name in TransformerConfig.__dataclass_fields__


@on_ranks(2)
def test_each_head_of_multi_token_prediction_is_fused():
    models.start()
    variants = [{}, {"calculate_per_token_loss": True}, {"mtp_detach_heads": True}, {"mtp_loss_early_backward": True}]
    variants += [{"use_mup": True, "mup_output_mult": 0.3}]
    # A new model with tied weights predicts its input, so these tokens give Megatron some to count as accepted.
    batch = models.tokens()
    batch[0] = batch[0, 0]
    for tied, options in [(False, {}), *((True, options) for options in variants if all(map(has_option, options)))]:
        model = models.build("gpt" if tied else "llama", num_layers=1, mtp_num_layers=2)
        vars(model.config).update(options)
        stock = {**models.gradients(model, batch), **mtp_metrics()}
        mc2.enable(fused_loss=True, check=1)
        with mock.patch.object(left_out, "cross_entropy", wraps=left_out.cross_entropy) as fused:
            models.assert_agree({**models.gradients(model, batch), **mtp_metrics()}, stock, 2e-5)
        assert (verdicts(), fused.call_count) == ({"fused"}, 3), options
        mc2.disable()


@on_ranks(2)
def test_the_heads_add_to_one_main_grad_under_megatrons_ddp():
    models.start()

    def train(**options):
        model = models.build("gpt", num_layers=1, mtp_num_layers=1, **options)
        return models.Trainer(model, overlap=True, distributed_optimizer=True).run(range(2))

    stock = train()
    mc2.enable(fused_loss=True)
    models.assert_agree(train(gradient_accumulation_fusion=True), stock, 1e-4)
    assert verdicts() == {"fused"}
    mtp_metrics()


@on_ranks(2)
def test_it_falls_back_where_multi_token_prediction_reads_the_logits():
    from megatron.core.models.gpt import gpt_model

    def wrapping(owner, name):
        stock = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **kwargs: stock(*args, **kwargs))

    models.start()
    model, batch, changes = models.build("gpt", num_layers=1, mtp_num_layers=1), models.tokens(), []
    if not hasattr(model, "_postprocess"):
        changes += [("is replaced by", wrapping(model.mtp, "forward"))]
    if hasattr(gpt_model, "process_mtp_loss"):
        changes += [("is replaced by", wrapping(gpt_model, "process_mtp_loss"))]
    if has_option("mtp_kl_loss_weight"):
        changes += [("mtp_kl_loss_weight", mock.patch.object(model.config, "mtp_kl_loss_weight", 0.5))]
    if "return_argmax" not in inspect.signature(model.compute_language_model_loss).parameters:
        mtp = sys.modules[type(model.mtp).__module__]
        changes += [("accepted tokens", mock.patch.object(mtp, "_compute_mtp_acceptance_counts", create=True))]
    for reason, change in changes:
        with change:
            stock = models.gradients(model, batch)
            mc2.enable(fused_loss=True)
            models.assert_agree(models.gradients(model, batch), stock)
            assert [reason in verdict for verdict in verdicts()] == [True], reason
            mc2.disable()
    mtp_metrics()


@on_ranks(2)
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_mindspeed_llms_model_has_its_scale_cap_and_shift_honoured(sequence_parallel):
    models.start()
    batch = models.tokens()
    batch[0, -1] = -100
    everything = {"output_multiplier_scale": 3.0, "output_logit_softcapping": 1.5, "is_instruction_dataset": True}
    with fake_mindspeed.installed():
        from mindspeed_llm.core.models.gpt.gpt_model import GPTModel

        model = models.build("llama", num_layers=1, sequence_parallel=sequence_parallel)
        model.__class__ = GPTModel
        for options in (*({name: value} for name, value in everything.items()), everything, {"in_chunks": True}):
            with mock.patch.multiple(model, **options):
                stock = models.gradients(model, batch)
                mc2.enable(fused_loss=True, check=1)
                models.assert_agree(models.gradients(model, batch), stock)
                assert verdicts() == {"the model has a loss of its own" if "in_chunks" in options else "fused"}
                mc2.disable()


@on_ranks(2)
def test_it_falls_back_wherever_the_logits_are_wanted_or_changed():
    from megatron.core import tensor_parallel
    from megatron.core.models.common.language_module import language_module
    from megatron.core.models.gpt import GPTModel

    class OwnLoss(GPTModel):
        def compute_language_model_loss(self, labels, logits):
            return super().compute_language_model_loss(labels, logits / 2)

    class OwnForward(GPTModel):
        def forward(self, inputs, positions, mask, labels):
            logits, _ = self.output_layer(self.decoder(self.embedding(inputs, positions), mask))
            return self.compute_language_model_loss(labels, logits.tanh())

    class OwnLayer(tensor_parallel.ColumnParallelLinear):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)[0] * 2, None

    def defer(model):
        model.output_layer.config = copy.copy(model.config)
        model.output_layer.config.defer_embedding_wgrad_compute = True
        vars(model.output_layer).update(embedding_activation_buffer=[], grad_output_buffer=[])

    def give_bias(model):
        model.output_layer.bias = torch.nn.Parameter(torch.randn(models.VOCABULARY // 2, device=device()))

    def observe(model):
        from megatron.core.tensor_observation import capture_tensor_observations

        stack.enter_context(capture_tensor_observations(lambda *args: None, frozenset(["output_logits"])))

    def own_entropy(model):
        owner = model if hasattr(model, "vocab_parallel_cross_entropy") else tensor_parallel
        stack.enter_context(mock.patch.object(owner, "vocab_parallel_cross_entropy", lambda logits, *_: logits.sum(-1)))

    def smooth_the_fused_entropy(model):
        def smoothed(logits, labels, *_):
            return tensor_parallel.vocab_parallel_cross_entropy(logits, labels, 0.1)

        model.config.cross_entropy_loss_fusion = True
        if hasattr(model, "vocab_parallel_cross_entropy"):
            model.vocab_parallel_cross_entropy = smoothed
        else:
            stack.enter_context(mock.patch.object(language_module, "fused_vocab_parallel_cross_entropy", smoothed))

    def change_a_step_of_the_entropy(model):
        steps = inspect.getmodule(tensor_parallel.vocab_parallel_cross_entropy).VocabParallelCrossEntropy
        largest = steps.calculate_logits_max
        stack.enter_context(mock.patch.object(steps, "calculate_logits_max", lambda logits: largest(logits / 2)))

    changes = [
        ("loss of its own", smooth_the_fused_entropy),
        ("loss of its own", change_a_step_of_the_entropy),
        ("hook", lambda model: model.output_layer.register_forward_hook(lambda _, x, out: (out[0].tanh(), None))),
        ("adapter", lambda model: mc2.lora.inject(model, targets="output_layer")),
        ("bias", give_bias),
        ("deferred", defer),
        ("gathered", lambda model: setattr(model.output_layer, "gather_output", True)),
        ("loss of its own", lambda model: setattr(model, "__class__", OwnLoss)),
        ("loss of its own", own_entropy),
        ("forward is not", lambda model: setattr(model, "__class__", OwnForward)),
        ("plain ColumnParallelLinear", lambda model: setattr(model.output_layer, "__class__", OwnLayer)),
    ]
    if torch.__version__ >= "2.7":  # on 2.6, stock Megatron's own loss fails under this hook
        changes += [("hook", lambda model: model.output_layer.register_full_backward_hook(lambda *args: None))]
    if hasattr(GPTModel, "_scale_logits"):
        changes += [("scales its logits", lambda model: setattr(model, "_scale_logits", torch.sin))]
        changes += [("logged", observe)]
    models.start()
    batch = models.tokens()
    for reason, change in changes:
        with contextlib.ExitStack() as stack:
            # Megatron 0.12 gathers no logits under sequence parallelism.
            change(model := models.build("llama", num_layers=1, sequence_parallel=reason != "gathered"))
            stock = models.token_losses(model, batch)
            mc2.enable(fused_loss=True)
            stack.callback(mc2.disable)
            torch.testing.assert_close(models.token_losses(model, batch), stock)
            assert [reason in verdict for verdict in verdicts()] == [True], reason

    mc2.enable(fused_loss=True)
    model, future = models.build("llama", num_layers=1), torch.ones(1, 1, 16, 16, device=device()).triu(1).bool()
    assert model(batch[:, :-1], None, future).shape == (models.BATCH, models.LENGTH, models.VOCABULARY // 2)
    assert verdicts() == {"there are no labels, so the model returns its logits"}

    # A pre-hook sees no logits, and what it does to the input counts.
    model.output_layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * 0)
    assert models.token_losses(model, batch).sub(torch.tensor(models.VOCABULARY).log()).abs().max() < 1e-5
    assert verdicts() == {"fused"}
