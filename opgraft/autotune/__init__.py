"""`opgraft.tune`: times a site's legal candidates and its original, on either host's bench."""
