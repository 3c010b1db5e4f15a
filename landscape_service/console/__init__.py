"""What a user at a terminal sees and sends: progress, units and signals."""
