"""The output layer and cross entropy as one operation."""
