"""The config's sections: each key's type, default and meaning. `config` reads them from YAML."""
