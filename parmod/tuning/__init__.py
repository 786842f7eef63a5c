"""Many jobs for one question: studies, and searches with Ray Tune."""
