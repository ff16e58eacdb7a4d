"""A GPU as a platform: the real one, one emulated on the CPU, and a stand-in to compile for."""
