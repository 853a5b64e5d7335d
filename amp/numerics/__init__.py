"""Everything that runs a model: calibration, the twin, verification, the tuner."""
