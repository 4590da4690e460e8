"""The package version, which the build reads and every saved run records."""

VERSION = "0.1.0"
