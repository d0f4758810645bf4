# fibmirror's labs with BMv2 and p4c, which this image of the P4 project already holds.
#   docker build -t fibmirror . && docker run --rm -it --privileged fibmirror
FROM p4lang/p4c:latest

RUN apt-get update && apt-get install -y --no-install-recommends make
COPY . /fibmirror
WORKDIR /fibmirror
RUN make setup

CMD ["make", "lab", "TARGET=bmv2"]
