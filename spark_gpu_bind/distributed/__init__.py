"""Gang-scheduled training and batch prediction for any framework."""
