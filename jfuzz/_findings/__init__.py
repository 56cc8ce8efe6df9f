"""From a suspect to a finding, on the host: confirm, locate, shrink."""
