"""The page behind `spola report`."""
