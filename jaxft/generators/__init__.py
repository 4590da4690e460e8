"""Sources of training episodes, fitted to the training rows."""
