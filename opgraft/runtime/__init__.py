"""What runs a grafted call: the torch ops, the launchers, and the cache of C++ builds."""
