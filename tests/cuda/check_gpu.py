"""Print the doctor's findings, and fail unless there is a GPU and each one gives the known answers."""

import sys

from pca_gpu.doctor import examine

if __name__ == "__main__":
    findings = examine()
    for finding in findings:
        print("ok" if finding.ok else "NO", f"{finding.subject}: {finding.detail}", finding.remedy)
    gpus = [finding.ok for finding in findings if finding.subject.startswith("cuda:")]
    sys.exit(0 if gpus and all(gpus) else 1)
