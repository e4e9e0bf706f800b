"""The two ways in which MindSpeed's grouped linears hold their experts' weights."""

import torch


class MindSpeedTEGroupedLinear(torch.nn.Module):
    is_column = True

    def __init__(self, num_gemms, input_size, output_size, *, config, **ignored):
        super().__init__()
        split = config.expert_tensor_parallel_size
        self.num_gemms, self.config, self.is_first_microbatch = num_gemms, config, True
        self.input_size = input_size // (1 if self.is_column else split)
        self.output_size = output_size // (split if self.is_column else 1)
        for name, shape in self.shapes().items():
            self.register_parameter(name, torch.nn.Parameter(torch.zeros(shape, dtype=config.params_dtype)))
            getattr(self, name).allreduce = config.expert_model_parallel_size == 1

    def shapes(self):
        return {f"weight{index}": (self.output_size, self.input_size) for index in range(self.num_gemms)}

    def matrices(self):
        return [getattr(self, f"weight{index}").t() for index in range(self.num_gemms)]

    def forward(self, x, m_splits):
        return torch.cat([rows @ matrix for rows, matrix in zip(x.split(m_splits), self.matrices(), strict=True)]), None


class MindSpeedTEPerformanceGroupedLinear(MindSpeedTEGroupedLinear):
    def shapes(self):
        return {"weight": (self.num_gemms, self.output_size, self.input_size)}

    def matrices(self):
        return self.weight.view(self.num_gemms, self.input_size, self.output_size)  # not a transpose
