# Study: MTRL's excess robust risk against t, the source tasks. The representation's term is 1/√t.
extends: study-source-samples
data: {source_size: 40}
study: {vary: data.sources, values: [8, 20, 50]}
