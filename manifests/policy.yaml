# The default policy: only the four rules of PodGC. To set yours, replace the braces.
# A remedy that lists the finalizer batch.kubernetes.io/job-tracking needs one more permission, and
# `archive` needs several: see "Install with kubectl" in docs/install.md.
{}
