"""Tables, pull-request text and the report."""
