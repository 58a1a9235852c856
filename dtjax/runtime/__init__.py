"""Devices and hosts: the mesh, the device plan and packing."""
