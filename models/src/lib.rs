//! Networks, losses and samplers.
