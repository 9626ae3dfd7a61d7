# What this site agrees to. A change applies from the next message.
format: 1

# train: learn from this site's images. evaluate: as an unseen site, score the final model
# on all its images. predict: as an unseen site, keep the final model.
roles: ["train", "evaluate", "predict"]

# Whether per-channel statistics of this site's feature maps may go to the server.
summaries: true

# Consent to bank=per_site, which shows this site's statistics, scale and shift to
# every other hospital, and puts them in the model.
per_site_bank: false

# No summary, score or loss is sent that rests on fewer images.
min_images: 10

# The site does not train on fewer images.
min_train_images: 10

# The methods allowed, such as [fedwin]. null allows any built-in one.
methods: null

# The installed plug-in models and methods that a server may name.
plug_ins: []

# The SHA-256 of the only settings allowed, as dry_run=true prints it.
approved_config: null

# The last day (UTC) on which the site answers, as YYYY-MM-DD.
expires: null

# The most updates of the weights that may ever leave, over all runs.
max_rounds: 10000

# Limits on the work that a server may ask for. null lifts one.
max_epochs: 20
max_batch_size: 512
max_image_size: 512
max_parameters: 100000000
