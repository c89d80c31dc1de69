"""From labelled series, scraped or queried, to readings. Shared by the exporter and Prometheus adapters."""
