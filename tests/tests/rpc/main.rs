//! `agent-rpc` against RabbitMQ, oslo.messaging and Neutron.

mod agent;
mod broker;
mod cache;
mod dhcp;
mod notifications;
mod optional;
mod oslo;
mod peer;
mod plugin;
mod shapes;
mod support;
mod transport;
