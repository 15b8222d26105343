"""Ships the top-level configs/ folder inside the wheel, which package discovery in pyproject.toml cannot express."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["rlmega", "rlmega.*"]), "rlmega.configs"],
    package_dir={"rlmega": "rlmega", "rlmega.configs": "configs"},
)
