"""`Engine.fit`: a run that can be interrupted anywhere. Start reading at fit.py."""
