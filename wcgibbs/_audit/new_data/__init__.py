"""`audit_shift`: what a metric is on new rows, from labelled reference rows."""
