"""The paper's evaluation protocol: COCO mAP, and the confidence threshold that maximises F1."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from faster_coco_eval import COCO, COCOeval_faster

from oodlib.data import Annotated
from oodlib.vos.inference import CORNERS


class Quality(NamedTuple):
    """A detector's performance on the ID classes.

    Attributes:
        map: Mean average precision over the IoUs from 0.5 to 0.95, as the paper reports it.
        map50: The same at IoU 0.5.
        threshold: The probability that maximises F1, averaged over classes; 0 if no box is correct.
    """

    map: float
    map50: float
    threshold: float


def assess(boxes: pd.DataFrame, truth: Annotated) -> Quality:
    """Evaluate detections against the ground truth.

    Args:
        boxes: The output of :func:`detect` on ``truth.images``.
        truth: The annotated images. Classes without objects are excluded from the means.

    Returns:
        The mAP and the confidence threshold, all 0 if ``boxes`` is empty.

    Raises:
        ValueError: ``truth`` has no objects other than ignored ones.
    """
    if all(objects.ignored.all() for objects in truth.objects):
        raise ValueError(f"truth must have an object that is not ignored, got none in {truth!r}")
    if boxes.empty:
        return Quality(0.0, 0.0, 0.0)
    evaluation = COCOeval_faster(
        *_convert_to_coco(boxes, truth), "bbox", print_function=lambda *_: None
    )
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    evaluation.accumulate()
    precision, scores = (evaluation.eval[key][..., 0, 0] for key in ("precision", "scores"))
    has_objects = precision[0, 0] >= 0  # the axes are IoU, recall and class
    precision, scores = precision[:, :, has_objects], scores[:, :, has_objects]

    curves, recall = precision.mean(axis=0), np.asarray(evaluation.params.recThrs)[:, None]
    f1 = 2 * curves * recall / np.maximum(curves + recall, 1e-12)
    best_scores = np.take_along_axis(scores.mean(axis=0), f1.argmax(axis=0)[None], axis=0)[0]
    thresholds = best_scores[f1.max(axis=0) > 0]
    threshold = float(thresholds.mean()) if len(thresholds) else 0.0
    return Quality(float(precision.mean()), float(precision[0].mean()), threshold)


def _convert_to_coco(boxes: pd.DataFrame, truth: Annotated) -> tuple[COCO, COCO]:
    """Return the ground truth and the detections as COCO datasets."""
    image_ids = {name: index for index, name in enumerate(truth.images.ids)}
    class_ids = {name: index for index, name in enumerate(truth.classes)}

    def make_record(image: int, name: str, box: list[float], **fields: float) -> dict[str, object]:
        bbox = [box[0], box[1], box[2] - box[0], box[3] - box[1]]
        return dict(image_id=image, category_id=class_ids[name], bbox=bbox, iscrowd=0, **fields)

    # COCO's evaluator ignores a non-crowd object only if its area is outside the evaluated range.
    annotations = [
        make_record(image, name, box, area=-1 if ignored else 1)
        for image, item in enumerate(truth.objects)
        for name, box, ignored in zip(item.names, item.boxes.tolist(), item.ignored, strict=True)
    ]
    columns = boxes.id, boxes["name"], boxes[CORNERS].to_numpy().tolist(), boxes.probability
    detections = [
        make_record(image_ids[image], name, box, area=1, score=score)
        for image, name, box, score in zip(*columns, strict=True)
    ]
    header = {
        "images": [{"id": index} for index in image_ids.values()],
        "categories": [{"id": index, "name": name} for name, index in class_ids.items()],
    }
    coco_truth, coco_detections = (
        COCO(header | {"annotations": [row | {"id": index} for index, row in enumerate(rows, 1)]})
        for rows in (annotations, detections)
    )
    return coco_truth, coco_detections
