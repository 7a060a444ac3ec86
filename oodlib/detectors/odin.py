"""ODIN, which runs the network again on perturbed inputs."""

__lazy_modules__ = ["oodlib.features.extraction"]

import hashlib

import torch
from torch import Tensor

from oodlib.detectors._base import Detector, create_option
from oodlib.detectors._batch import to_tensor
from oodlib.detectors.logits import MSP
from oodlib.features.container import Features
from oodlib.features.extraction import run_pass


class ODIN(Detector):
    """MSP at a high temperature, after a step towards the predicted class :cite:p:`liang2018odin`.

    It requires features from :func:`~oodlib.extract`, which refer to the network and the images,
    and its result is cached with them. For other features, ``create("msp", temperature=1000)`` is
    the same score without the perturbation.

    Args:
        temperature: The divisor of the logits.
        epsilon: The size of the signed gradient step, for pixel values from 0 to 1.
        log_odds: Return the log-odds instead of the probability, as in MSP.
    """

    name = "odin"
    score_needs = ("images", "logits")

    temperature: float = create_option(1000.0, strict=True)
    epsilon: float = create_option(0.0014, high=1)
    log_odds: bool = True

    def _score_all(self, test: Features) -> Tensor:
        assert test.source is not None
        backbone = test.source.backbone
        head = [to_tensor(part).float().to(backbone.device) for part in test.head or ()]

        def compute_logits(inputs: Tensor) -> Tensor:
            outputs = backbone.forward(inputs)
            return outputs["embeddings"] @ head[0].T + head[1] if head else outputs["logits"]

        def perturb_batch(inputs: Tensor) -> dict[str, Tensor]:
            with torch.enable_grad():
                log_p = (compute_logits(inputs.requires_grad_()) / self.temperature).log_softmax(1)
                (gradient,) = torch.autograd.grad(log_p.max(dim=1).values.sum(), inputs)
            perturbation = self.epsilon * backbone.get_pixel_scale(inputs) * gradient.sign()
            return {column: compute_logits(inputs + perturbation)}

        head_digest = hashlib.sha256(b"".join(part.tobytes() for part in test.head or ()))
        column = f"odin-{self.temperature}-{self.epsilon}-{head_digest.hexdigest()[:16]}"
        logits = run_pass(test.source, perturb_batch, [column], "odin")[column]
        msp = MSP(temperature=self.temperature, log_odds=self.log_odds)
        return msp._score_all(Features(test.embeddings, logits))
