"""The workers that own the model, inline or on Ray, and the scheduler that keeps them busy."""
