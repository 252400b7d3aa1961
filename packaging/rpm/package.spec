# `scripts/package` defines agent, agent_version and tree, where it has laid out the files.
# The scripts are Debian's. Where dpkg names the action, rpm counts the versions that will be left.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w3.zstdio

Name: neutron-agents-%{agent}
Version: %{agent_version}
Release: 1
License: Apache-2.0
Requires(post): shadow-utils
%if "%{agent}" == "ovs"
Summary: Open vSwitch agent for OpenStack Neutron
Recommends: ipset, iptables
%else
Summary: DHCP agent for OpenStack Neutron
Requires: dnsmasq >= 2.85, iptables
Recommends: haproxy >= 2.4
%endif

%description
A replacement for one of Neutron's agents that reads the same files.
It installs beside that agent, and does nothing until it is started.

%install
cp -a %{tree}/usr %{buildroot}

%files -f %{tree}.files
%dir /usr/lib/neutron-agents
%dir /usr/lib/neutron-agents/bin
%dir /usr/share/neutron-agents
%dir /usr/share/doc/%{name}
%dir /usr/share/doc/%{name}/maintainers

%post
if [ "$1" -gt 1 ]; then set -- configure upgrade; else set -- configure ''; fi
%include %{tree}.scripts/postinst

%preun
if [ "$1" = 0 ]; then set -- remove; fi
%include %{tree}.scripts/prerm

%postun
if [ "$1" = 0 ]; then set -- remove; fi
%include %{tree}.scripts/postrm
