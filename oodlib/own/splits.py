"""The assignment of groups of images to fitting, calibration, selection and reporting."""

import numpy as np
import pandas as pd

from oodlib.metrics import images_to_calibrate

ID_SETS = ("train", "test")
MIN_TEST_GROUPS = 4  # two to select on, and two to report on
_CALIBRATION_FRACTION, _TEST_FRACTION, _MAX_CALIBRATION_COUNT = 0.2, 0.25, 2000
# With fewer calibration groups, one split leaves the threshold too noisy.
_MAX_CROSS_VALIDATED_COUNT = 200
_GROUP_HINT = (
    "Near duplicates and images that share a group count as one; if yours are independent "
    "although they look alike, set group_duplicates to False"
)


def assign_parts(
    table: pd.DataFrame,
    labels: np.ndarray,
    order: np.ndarray,
    tpr: float,
    trained_on: bool,
    seed: int,
) -> pd.DataFrame:
    """Return the table with each image's ``part``, ``cv_fold`` and ``represents_group``.

    Args:
        table: The ``set`` and ``group`` of each image.
        labels: (images,), the class indices.
        order: The usable rows, in an order that ignores their names. The others are ``unused``.
        tpr: The target rate, which sets the fewest calibration groups.
        trained_on: The network has seen ``train``, so only test images may calibrate.
        seed: For the shuffle.
    """
    generator = np.random.default_rng(seed)
    sets, groups = table["set"].to_numpy(), table["group"].to_numpy()
    parts, folds = np.full(len(table), "unused", object), np.full(len(table), -1)
    # Groups are shuffled, not images, which would put the large groups first.
    group_order = generator.permutation(pd.unique(groups[order]))
    order = generator.permutation(order)
    # A threshold needs independent scores, so one random image stands for each group.
    represents_group = np.zeros(len(table), bool)
    represents_group[order[np.unique(groups[order], return_index=True)[1]]] = True

    def list_groups(name: str) -> np.ndarray:
        return group_order[np.isin(group_order, groups[order[sets[order] == name]])]

    def list_rows(selected_groups: np.ndarray) -> np.ndarray:
        return order[np.isin(groups[order], selected_groups)]

    train, test = map(list_groups, ID_SETS)
    if trained_on and "test" not in sets:
        raise ValueError("your own weights have seen train, so they need test images too")
    train_rows = list_rows(train)
    parts[train_rows] = "fit"
    # One group of each class is always fitted on.
    first_rows = train_rows[np.unique(labels[train_rows], return_index=True)[1]]
    spare = train[~np.isin(train, groups[first_rows])]
    if "test" not in sets:
        test, spare = np.split(spare, [round(_TEST_FRACTION * len(spare))])

    pool, min_count = test if trained_on else spare, images_to_calibrate(tpr)
    if len(pool) < 2 * min_count:
        hint = f". {_GROUP_HINT}" if len(list_rows(pool)) > len(pool) else ""
        raise ValueError(
            f"tpr={tpr} needs {min_count} images to calibrate on, and as many besides; only "
            f"{len(pool)} {ID_SETS[trained_on]} images are free. Add some, or lower tpr{hint}"
        )
    count = max(min_count, min(_MAX_CALIBRATION_COUNT, int(_CALIBRATION_FRACTION * len(pool))))
    is_cross_validated = count < _MAX_CROSS_VALIDATED_COUNT and not trained_on
    for fold in range(len(pool) // count if is_cross_validated else 1):
        folds[list_rows(pool[fold * count : (fold + 1) * count])] = fold
    parts[folds == 0] = np.where(represents_group[folds == 0], "calibrate", "unused")

    tested = {"test": test[count:] if trained_on else test}
    tested |= {name: list_groups(name) for name in pd.unique(sets) if name not in ID_SETS}
    for name, set_groups in tested.items():
        halves = [list_rows(set_groups[start::2]) for start in (0, 1)]
        if len(set_groups) < MIN_TEST_GROUPS and name != "test":
            # An OOD set may be alike throughout. Its intervals still count the groups.
            halves = [list_rows(set_groups)[start::2] for start in (0, 1)]
        if min(map(len, halves)) < MIN_TEST_GROUPS // 2:
            raise ValueError(
                f"{name} needs at least {MIN_TEST_GROUPS} images that are in no earlier set, to "
                f"pick on half and report on half; it has {sum(map(len, halves))}"
                + f". {_GROUP_HINT}"
                * (name == "test")
            )
        parts[halves[0]], parts[halves[1]] = "pick", "report"
    return table.assign(part=parts, cv_fold=folds, represents_group=represents_group)
