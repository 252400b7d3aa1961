//! The daemons in a real cloud: the main path.

mod lab;
