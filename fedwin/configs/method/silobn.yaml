name: silobn
