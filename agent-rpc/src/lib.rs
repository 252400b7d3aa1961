//! oslo.messaging over RabbitMQ, with typed Neutron clients.
