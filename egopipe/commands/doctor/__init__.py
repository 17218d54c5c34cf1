"""`egopipe doctor`: checks of the installation, and of a device's results against the CPU's."""
