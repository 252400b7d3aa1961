//! The agents' runtime: configuration beside the real oslo.config, and a daemon's life.

mod daemon;
mod manager;
mod oslo;
