SECTIONS { .text.tls : { *(.text.*rustls*) } } INSERT AFTER .text;
