# Adds the daemons to one of kolla's Neutron images, whatever its distribution. In the folder that
# holds the archive from `scripts/package`:
#
#     docker build --file Dockerfile --build-arg BASE=IMAGE:TAG --tag IMAGE:TAG-agents .
#
# A template override for kolla-build cannot do this, since kolla sets the user after its last block.
ARG BASE
FROM $BASE

# kolla's user gets its privileges through sudo, which the daemons never call.
USER root
ADD neutron-agents-*.tar.gz /
ENV PATH=/usr/lib/neutron-agents/bin:$PATH
# The metadata proxy faces guests, and would otherwise run as the agent's user.
ENV OS_DEFAULT__METADATA_PROXY_USER=neutron OS_DEFAULT__METADATA_PROXY_GROUP=neutron
