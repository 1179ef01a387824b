"""A user's `worker_extension_cls`, through which the tests reach into a rank."""

import zlib

import torch

NAME = "tests.gpu.extension.Extension"
# Scores with this spread make each token attend to a few others, so that it matters which blocks it reads.
_SCORE_SPREAD = 3.0


class Extension:
    @torch.no_grad()
    def draw_weights_of_a_trained_models_scale(self):
        """They follow from their names, so two engines get the same ones."""
        model = self.model_runner.get_model()
        for name, weight in model.state_dict().items():
            _draw(name, weight)
        for module in model.modules():
            if "RMSNorm" in type(module).__name__:
                _set_gain(module, 1.0)
        for module in model.modules():
            if hasattr(getattr(module, "attn", None), "impl"):
                _sharpen(module)
        if "Gemma" in type(model).__name__:
            # Its head is its embeddings, and with large ones it would only repeat the last token.
            model.model.embed_tokens.weight *= 0.3 / model.config.hidden_size**0.5
            _set_gain(model.model.norm, 4.0)

    def share_eagerly_and_count_preemptions(self):
        """The model is so small that sharing would never be worth its cost."""
        from promptmill.worker.engines.vllm.shared_attention import backend

        backend.WORTHWHILE_BYTES = backend.RETRY_BYTES = 1
        self.preemptions, execute = 0, self.model_runner.execute_model

        def counting(step, *args, **kwargs):
            self.preemptions += len(step.preempted_req_ids or ())
            return execute(step, *args, **kwargs)

        self.model_runner.execute_model = counting

    def count_preemptions(self):
        return self.preemptions

    def check_with_a_merge_that_does_nothing(self):
        from unittest.mock import patch

        from promptmill.worker.engines.vllm.shared_attention import plan, startup

        with patch.object(plan.Plan, "merge"):
            return startup.turn_on(self.model_runner)[1]

    def run_out_of_memory_in_the_next_step(self):
        self.model_runner.execute_model = lambda *_, **__: torch.empty(2**42, dtype=torch.uint8, device="cuda")


def _draw(name, weight):
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    if weight.dim() > 1 and weight.is_floating_point():
        weight.normal_(std=1.0 if "embed_tokens" in name else weight.shape[-1] ** -0.5, generator=generator)
    elif name.endswith("sinks"):
        weight.normal_(8.0, 1.0, generator=generator)
    elif name.endswith("A_log"):  # A state then lasts for ten to a thousand tokens.
        weight.uniform_(-7.0, -2.0, generator=generator)
    elif name.endswith("layer_scalar"):
        weight.fill_(1.0)


def _set_gain(norm, gain):
    if getattr(norm, "weight", None) is not None:
        norm.weight.fill_(gain - 1 if "Gemma" in type(norm).__name__ else gain)


def _sharpen(attention):
    gain = _SCORE_SPREAD / (attention.attn.impl.scale * attention.attn.head_size**0.5)
    if hasattr(attention, "q_norm"):
        _set_gain(attention.q_norm, gain)
    else:
        attention.qkv_proj.weight *= gain**0.5
