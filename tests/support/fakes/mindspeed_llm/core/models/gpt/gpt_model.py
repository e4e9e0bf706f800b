"""What MindSpeed-LLM's model does around its output layer. The real one reads these options from the arguments."""

import torch
from megatron.core.models import gpt


class GPTModel(gpt.GPTModel):
    output_multiplier_scale = output_logit_softcapping = None
    is_instruction_dataset = in_chunks = False

    def forward(self, input_ids, position_ids, attention_mask, labels=None):
        hidden = self.decoder(self.embedding(input_ids, position_ids), attention_mask)
        if self.in_chunks:
            return (hidden @ self.output_layer.weight.t()).logsumexp(-1).mean()
        logits, _ = self.output_layer(hidden, weight=None)
        if self.output_multiplier_scale:
            logits = logits * self.output_multiplier_scale
        if cap := self.output_logit_softcapping:
            logits = torch.tanh(logits / cap) * cap
        if self.is_instruction_dataset:
            labels, logits = labels[:, 1:].contiguous(), logits[:-1, :, :].contiguous()
        return self.compute_language_model_loss(labels, logits)
