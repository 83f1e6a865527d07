# Vaswani et al. (2017). Its values are the defaults in mtgraph/config/model.py.
{}
