"""Runs in MLflow. Nothing else in the project imports MLflow.

MLflow starts its telemetry when it is imported, so that is turned off here first.
"""

import os

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
