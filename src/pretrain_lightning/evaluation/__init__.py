"""Model evaluation: metrics, calibration, likelihood, retrieval and shallow baselines."""
