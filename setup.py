from setuptools import setup

# The list is explicit because the top-level patches/ installs as mc2.patches.
setup(
    packages=["mc2", "mc2.backends", "mc2.bench", "mc2.cli", "mc2.lora", "mc2.patches"],
    package_dir={"mc2": "mc2", "mc2.patches": "patches"},
    package_data={"mc2": ["py.typed"]},
)
