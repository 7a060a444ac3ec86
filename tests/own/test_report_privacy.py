"""The report is shared, so it must not contain directory names."""

from helpers import build_report
from synthetic_files import write_images


def test_report_names_files_but_no_directory(tmp_path):
    directories = {"a": "home/patient_0042/scans", "b": "mnt/client_0007/scans"}
    rows = [
        f"{path},{label}"
        for seed, (label, directory) in enumerate(directories.items())
        for path in sorted(write_images(tmp_path / directory, 40, seed).iterdir())
    ]
    (tmp_path / "train.csv").write_text("\n".join(["path,label", *rows, rows[0]]))
    write_images(tmp_path / "ward_9/test/bed_3", 8, 5)
    page = build_report(tmp_path / "train.csv", [tmp_path / "ward_9/test"]).page()
    assert "0000.png in train: the same image" in page
    assert not any(name in page for name in ("patient_0042", "client_0007", "ward_9", "bed_3"))
