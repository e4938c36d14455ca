"""Ranks meeting, talking and recovering. Knows no model.

Each rank is a supervisor and a worker process. The supervisors (`launcher`, `supervisor`,
`worker_process`, and `reception` and `coordinator` beside rank 0) never import torch, so nothing
that NCCL does can stop them. The workers (`worker_side`, `backend`, `group`) compute, and are
replaced together whenever one of them fails.
"""
