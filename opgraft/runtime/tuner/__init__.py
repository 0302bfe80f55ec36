"""Times a site's legal candidates and its original. Nothing here knows a host."""
