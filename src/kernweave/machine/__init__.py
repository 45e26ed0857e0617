"""The processors that Kernweave compiles for, and the operating system that it runs on."""
