from setuptools import find_packages, setup

# The top-level patches/ installs as mc2.patches.
patches = find_packages(include=["patches", "patches.*"])
setup(
    packages=sorted({*find_packages(include=["mc2", "mc2.*"]), *(f"mc2.{name}" for name in patches)}),
    package_dir={"mc2": "mc2", "mc2.patches": "patches"},
    package_data={"mc2": ["py.typed"]},
)
