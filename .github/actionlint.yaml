# These are GitHub's own runners, which actionlint 1.7.12 does not list.
self-hosted-runner:
  labels: [ubuntu-26.04, ubuntu-26.04-arm]
