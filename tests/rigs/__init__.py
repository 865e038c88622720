"""Set-ups that really cause a fault, and look at what it leaves."""
