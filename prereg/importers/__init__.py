"""External results into a locked grid."""
