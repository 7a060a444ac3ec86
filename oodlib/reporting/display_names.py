"""The display name of each method and metric. The order fixes each method's colour."""

import re

FAMILIES = {
    "Logits": {
        "msp": "MSP",
        "maxlogit": "MaxLogit",
        "energy": "Energy",
        "gen": "GEN",
        "klmatching": "KL-matching",
        "openmax": "OpenMax",
        "odin": "ODIN",
    },
    "Shaping": {"react": "ReAct", "dice": "DICE", "ash": "ASH", "scale": "SCALE"},
    "Geometry": {"gradnorm": "GradNorm", "she": "SHE", "fdbd": "fDBD", "nci": "NCI"},
    "Gaussian": {
        "mahalanobis": "Mahalanobis",
        "rmds": "RMDS",
        "mahalanobis++": "Mahalanobis++",
        "rmds++": "RMDS++",
        "fusion": "Fusion",
    },
    "Neighbours": {"knn": "KNN", "nnguide": "NNGuide", "oodd": "OODD"},
    "Density": {"kde": "KDE", "lof": "LOF", "tapuud": "TAPUUD"},
    "Subspace": {
        "residual": "Residual",
        "vim": "ViM",
        "neco": "NECO",
        "cop": "CoP",
        "corp": "CoRP",
        "nusa": "NuSA",
        "gradorth": "GradOrth",
    },
    "Layers": {
        "gram": "Gram",
        "featurenorm": "FeatureNorm",
        "mbm": "MBM",
        "nan": "NAN",
        "nmd": "NMD",
        "xood-m": "XOOD-M",
    },
}
CLIP_FAMILIES = {
    "Zero-shot": {"mcm": "MCM", "gl-mcm": "GL-MCM"},
    "CoOp": {"coop-mcm": "CoOp-MCM", "coop-gl": "CoOp-GL"},
    "LoCoOp": {"locoop-mcm": "LoCoOp-MCM", "locoop-gl": "LoCoOp-GL"},
    "NPOS": {"npos-mcm": "NPOS-MCM", "npos-gl": "NPOS-GL"},
}
OCO_VARIANTS = {
    "oco": "OCO",
    "oco-empty": "Empty table",
    "oco-permuted": "Class-permuted table",
    "oco-uncounted": "Table without vote counts",
    "oco-single": "Single formula alone",
    "oco-typical": "Typical formula alone",
    "oco-atypical": "Atypical formula alone",
}
VOS_METHODS = {
    "vos": "VOS",
    "vos-logistic": "VOS, logistic score",
    "vos-mlp": "VOS, MLP head",
    "vos-one": "One candidate",
    "mixup": "Mixup",
    "noise": "Noise",
    "negatives-random": "Random negatives",
    "negatives-all": "All negatives",
    "negatives-background": "Pure background",
    "gan": "GAN on features",
    "gan-energy": "GAN on features, energy",
    "godin": "Generalized ODIN",
    "plain": "Without VOS",
}
# The four families of Anthony et al., with those of their detectors that are built here.
GORILLA_FAMILIES = {
    "Feature": (
        *("mahalanobis", "mbm", "knn", "kde", "lof", "gram", "nmd", "featurenorm", "nan"),
        *("nusa", "cop", "corp", "residual", "tapuud", "xood-m"),
    ),
    "Confidence": ("msp", "odin", "gradnorm", "gradorth", "react", "ash", "dice", "she", "vim"),
    "Ad hoc": ("reject-class", "outlier-exposure"),
    "External": ("realnvp", "deepsvdd"),
}
_TRAINED = {
    "reject-class": "Reject class",
    "outlier-exposure": "Outlier exposure",
    "realnvp": "RealNVP",
    "deepsvdd": "DeepSVDD",
    "locoop": "LoCoOp",
}
_METRICS = {
    "auroc": "AUROC",
    "aupr_in": "AUPR-In",
    "aupr_out": "AUPR-Out",
    "fpr95_id": "FPR95 (ID positive)",
    "fpr95_ood": "FPR95 (OOD positive)",
    "fpr80_id": "FPR80 (ID positive)",
}
_DISPLAY_NAMES = (
    _METRICS
    | OCO_VARIANTS
    | VOS_METHODS
    | _TRAINED
    | {
        name: text
        for family in (FAMILIES | CLIP_FAMILIES).values()
        for name, text in family.items()
    }
)


def get_display_name(name: object) -> str:
    """Return the published spelling of a method or metric.

    Args:
        name: A method may carry a layer or a projection, as in ``knn@layer2`` and ``nan+random``.

    Returns:
        The display name; for an unknown name, the name itself.
    """
    method, separator, suffix = re.split(r"([@+])(?=\w)|$", str(name), maxsplit=1)
    if separator and method in _DISPLAY_NAMES:
        return f"{_DISPLAY_NAMES[method]} {'at' if separator == '@' else '+'} {suffix}"
    return _DISPLAY_NAMES.get(str(name), str(name))
