"""The remedy for a build that does not load. It is apart so that the doctor can give it without loading anything."""

REBUILD = (
    "Rebuild it from Yali's source folder with\n"
    "    pip install --no-build-isolation --no-deps --no-cache-dir --force-reinstall ."
)
